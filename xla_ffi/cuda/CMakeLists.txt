find_python_package(NVIDIA_DIR nvidia)
find_path(CUDA_HEADER_DIR cuda.h PATHS "${NVIDIA_DIR}/cu13/include" NO_DEFAULT_PATH REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_backend_module(cuda ${sources})
target_include_directories(_cuda_ffi PRIVATE kernels)
target_include_directories(_cuda_ffi SYSTEM PRIVATE "${CUDA_HEADER_DIR}")
target_link_libraries(_cuda_ffi PRIVATE ${CMAKE_DL_LIBS})

# Kernels ship as source, and are compiled when first used.
install(DIRECTORY kernels DESTINATION jaxflash/backends/cuda COMPONENT cuda_kernels)

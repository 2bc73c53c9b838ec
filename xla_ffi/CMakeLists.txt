cmake_minimum_required(VERSION 3.20)
project(jaxflash LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# From Python 3.12 on, scikit-build-core asks for the stable ABI, so that one wheel serves every later release.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to the folder of an installed Python package, without importing it.
function(find_python_package variable package)
  if(NOT ${variable})
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(list(u.find_spec('${package}').submodule_search_locations)[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    set(${variable} "${folder}" PARENT_SCOPE)
  endif()
endfunction()

find_python_package(JAXLIB_DIR jaxlib)
find_python_package(NANOBIND_DIR nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${NANOBIND_DIR}/cmake")

# A call carries the digest of the headers that describe it, so that a program exported by another release is refused.
file(GLOB_RECURSE shared_headers CONFIGURE_DEPENDS cuda/kernels/*.h)
list(APPEND shared_headers "${PROJECT_SOURCE_DIR}/table.h" "${PROJECT_SOURCE_DIR}/call.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared_headers})
set(abi "")
foreach(header IN LISTS shared_headers)
  file(SHA256 "${header}" digest)
  string(SHA256 abi "${abi}${digest}")
endforeach()
string(SUBSTRING "${abi}" 0 15 abi)
file(CONFIGURE OUTPUT abi.h CONTENT "#pragma once\nnamespace jaxflash { inline constexpr long long kAbi = 0x@abi@; }\n")

# Each backend's handlers are one extension module, jaxflash.backends._<backend>_ffi.
function(add_backend_module backend)
  set(target _${backend}_ffi)
  nanobind_add_module(${target} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
  target_include_directories(${target} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_options(${target} PRIVATE -Wall)
  install(TARGETS ${target} LIBRARY DESTINATION jaxflash/backends COMPONENT ${backend})
endfunction()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(JAXFLASH_BACKENDS cpu cuda ascend CACHE STRING "The backends to build")
else()
  set(JAXFLASH_BACKENDS cpu CACHE STRING "The backends to build")
endif()
foreach(backend IN LISTS JAXFLASH_BACKENDS)
  add_subdirectory(${backend})
endforeach()

# nanobind runs at import and little after, so its build time matters more than its speed.
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -O1)
    set_target_properties(${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endforeach()

add_backend_module(cpu module.cc threads.cc visibility.cc kernels/avx512.cc kernels/avx2.cc kernels/portable.cc)
target_compile_options(_cpu_ffi PRIVATE -ffp-contract=fast)

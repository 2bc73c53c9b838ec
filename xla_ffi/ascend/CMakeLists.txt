# The Ascend backend. It opens CANN at run time, so building it needs none.
add_backend_module(ascend
  cann.cc descriptors.cc lengths.cc module.cc npu.cc operators.cc staged.cc
  plugin/buffers.cc plugin/devices.cc plugin/executables.cc plugin/plugin.cc)
target_link_libraries(_ascend_ffi PRIVATE ${CMAKE_DL_LIBS})

# This code only launches work, so build time matters more than its speed.
target_compile_options(_ascend_ffi PRIVATE -O1)
set_target_properties(_ascend_ffi PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

lockstep_module(cpu EXCLUDE kernels/dot_product_tiles.cpp DEPENDS lockstep_base lockstep::comm lockstep_tensor)
# Only Highway's headers are used: we choose among its targets ourselves.
target_include_directories(lockstep_cpu SYSTEM PRIVATE ${hwy_INCLUDE_DIRS})

set_source_files_properties(layout/coded_panel.cpp layout/kv_layout.cpp layout/packing.cpp
                            kernels/sampler.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
set_source_files_properties(kernels/targets.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(lockstep_cpu PRIVATE kernels/dot_product_tiles.cpp)
  # Highway's oldest vector target on x86, which is then the portable kernel set.
  set_source_files_properties(kernels/targets.cpp PROPERTIES COMPILE_OPTIONS -mssse3)
endif()

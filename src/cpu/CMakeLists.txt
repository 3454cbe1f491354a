lockstep_module(cpu
  SOURCES
    adapter_rows.cpp
    batch_index.cpp
    cpu_platform.cpp
    executable.cpp
    fusion.cpp
    kernels/kernel_set.cpp
    kernels/targets.cpp
    kv_layout.cpp
    mapping.cpp
    packing.cpp
    roofline.cpp
    router.cpp
    sampler.cpp
    scratch_plan.cpp
    stages/adapters.cpp
    stages/attention.cpp
    stages/collective.cpp
    stages/expert_dispatch.cpp
    stages/experts.cpp
    stages/full_attention.cpp
    stages/latent_attention.cpp
    stages/linear.cpp
    stages/product.cpp
    stages/query_tile.cpp
    stages/rotary_kv_write.cpp
    stages/rowwise.cpp
    stages/sample.cpp
    thread_team.cpp
  DEPENDS lockstep_base lockstep::comm)
# Only Highway's headers are used: we choose among its targets ourselves.
target_include_directories(lockstep_cpu SYSTEM PRIVATE ${hwy_INCLUDE_DIRS})

set_source_files_properties(kv_layout.cpp packing.cpp sampler.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
set_source_files_properties(kernels/targets.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(lockstep_cpu PRIVATE kernels/dot_product_tiles.cpp)
  # Highway's oldest vector target on x86, which is then the portable kernel set.
  set_source_files_properties(kernels/targets.cpp PROPERTIES COMPILE_OPTIONS -mssse3)
endif()

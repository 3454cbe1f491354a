add_library(strict_platform MODULE strict_platform.cpp)
target_include_directories(strict_platform PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(strict_platform PRIVATE lockstep_cpu lockstep_tensor)
set_target_properties(strict_platform PROPERTIES PREFIX "" OUTPUT_NAME strict
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/platforms")

# The conformance suite; see docs/reference/plugins.md.
lockstep_test(platform
  SOURCES attention_test.cpp coding_test.cpp memory_test.cpp parallel_test.cpp recurrent_test.cpp
          rig.cpp rowwise_test.cpp sampling_test.cpp sequences.cpp
  DEPENDS comm_job lockstep_platform lockstep_weights lockstep::lockstep)
add_dependencies(platform_test strict_platform)

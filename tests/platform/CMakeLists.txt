add_library(strict_platform MODULE strict_platform.cpp)
target_link_libraries(strict_platform PRIVATE lockstep_cpu lockstep_tensor)
set_target_properties(strict_platform PROPERTIES PREFIX "" OUTPUT_NAME strict
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/platforms")

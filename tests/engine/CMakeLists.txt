lockstep_test(engine SERIAL
  SOURCES adapter_test.cpp control_test.cpp device_test.cpp engine_test.cpp moving_test.cpp
          replica_router_test.cpp schedule_test.cpp
  DEPENDS lockstep_engine)
add_dependencies(engine_test lockstep-worker strict_platform)

# In a folder of its own, since it hides the real plugin of that name.
add_library(mock_cuda_platform MODULE mock_cuda_platform.cpp)
target_link_libraries(mock_cuda_platform PRIVATE lockstep_tensor lockstep::lockstep)
set_target_properties(mock_cuda_platform PROPERTIES PREFIX "" OUTPUT_NAME cuda
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/mock-cuda")

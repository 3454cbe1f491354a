lockstep_test(weights SOURCES checkpoint_test.cpp fused_experts_test.cpp loader_test.cpp update_test.cpp
  DEPENDS lockstep_cpu lockstep_weights)

# For tests/weights/test_hub.py.
add_executable(fetch_model fetch_model.cpp)
target_link_libraries(fetch_model PRIVATE lockstep_weights)

lockstep_test(engine
  SOURCES adapter_test.cpp control_test.cpp engine_test.cpp router_test.cpp
  DEPENDS lockstep_engine)
target_compile_definitions(engine_test PRIVATE TEST_PLATFORMS="$<TARGET_FILE_DIR:strict_platform>")
add_dependencies(engine_test lockstep-worker strict_platform)

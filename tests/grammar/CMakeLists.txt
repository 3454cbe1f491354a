lockstep_test(grammar SOURCES compiler_test.cpp DEPENDS lockstep_grammar)
target_compile_definitions(grammar_test PRIVATE
  MODEL_FOLDER="${PROJECT_SOURCE_DIR}/tests/cli/version_0_1_0/model")

find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Tests spend their time in the library; optimising them would only slow the build.
add_compile_options(-O0)
include_directories("${CMAKE_CURRENT_SOURCE_DIR}")

add_library(test_support STATIC support/main.cpp)
target_include_directories(test_support PUBLIC "${PROJECT_SOURCE_DIR}/include"
                                               "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(test_support PUBLIC GTest::gmock rapidcheck fmt::fmt)

# lockstep_test(<name> [SERIAL] SOURCES ... DEPENDS ...): the GoogleTest program bin/<name>_test.
# SERIAL runs it alone, which short deadlines need, and ranks that wait for each other often.
function(lockstep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg SERIAL "" "SOURCES;DEPENDS")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE test_support ${arg_DEPENDS})
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 RUN_SERIAL ${arg_SERIAL})
endfunction()

lockstep_add_subdirectories("${CMAKE_CURRENT_SOURCE_DIR}")

# The CUDA platform's conformance tests run the program of tests/platform.
add_dependencies(cuda_emulator_test platform_test)

# What the Python tests of any folder may start or load, besides the package and their own programs.
add_custom_target(python_test_programs)
add_dependencies(python_test_programs
  lockstep_program cuda_emulator_plugin mock_cuda_platform store_backend strict_platform)
if(TARGET gloo_plugin)
  add_dependencies(python_test_programs gloo_plugin)
endif()

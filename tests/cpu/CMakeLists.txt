# These need nothing but the kernels, so they also run under the emulators.
add_library(tile_tests OBJECT kernel_set_test.cpp tiles_test.cpp)
target_link_libraries(tile_tests PUBLIC test_support lockstep_cpu)

lockstep_test(cpu SOURCES kernels_test.cpp platform_test.cpp sampler_test.cpp thread_team_test.cpp
              DEPENDS tile_tests lockstep_platform)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(amx_emulator_objects OBJECT amx/emulator.cpp amx/system_calls.cpp)
  target_compile_options(amx_emulator_objects PRIVATE -O2)
  add_library(amx_emulator MODULE $<TARGET_OBJECTS:amx_emulator_objects>)
  set_target_properties(amx_emulator PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  lockstep_test(cpu_amx SOURCES amx/amx_test.cpp DEPENDS tile_tests amx_emulator_objects)
  set_tests_properties(cpu_amx PROPERTIES SKIP_RETURN_CODE 77)
endif()

if(NOT LOCKSTEP_SANITIZE)
  include(Arm.cmake)
endif()

lockstep_test(cli SOURCES batch_format_test.cpp settings_test.cpp DEPENDS lockstep_cli)

# Not built by default: test_install.py builds it from an installed tree. The target lets clang-tidy
# find its flags.
add_executable(stream_and_abort EXCLUDE_FROM_ALL
               "${PROJECT_SOURCE_DIR}/examples/cpp/stream_and_abort.cpp")
target_link_libraries(stream_and_abort PRIVATE lockstep::lockstep)

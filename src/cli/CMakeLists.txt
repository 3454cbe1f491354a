lockstep_module(cli EXCLUDE main.cpp DEPENDS lockstep_server lockstep::comm lockstep::lockstep)
target_link_libraries(lockstep_cli PRIVATE CLI11::CLI11 ${CSV_LIBRARY} PkgConfig::zlib
                                           PkgConfig::zstd)

add_executable(lockstep_program main.cpp)
set_target_properties(lockstep_program PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_program PRIVATE lockstep_cli)
add_dependencies(lockstep_program lockstep-worker)
install(TARGETS lockstep_program RUNTIME DESTINATION bin)

lockstep_test(fields SOURCES tables_test.cpp DEPENDS lockstep_worker)

# The reference page is current. The target update_options_page makes it so.
add_executable(options_page options_page.cpp)
target_link_libraries(options_page PRIVATE lockstep_fields)
set(page "${PROJECT_SOURCE_DIR}/docs/reference/options.md")
add_custom_target(update_options_page
  COMMAND options_page < "${page}" > options.md
  COMMAND ${CMAKE_COMMAND} -E copy options.md "${page}")
add_test(NAME fields_page_is_current COMMAND sh -c
  [["$0" < "$1" | diff "$1" - || ! echo "build the target update_options_page"]]
  $<TARGET_FILE:options_page> "${page}")

# A member without a row does not compile. These copies of the headers give each struct one.
set(structs EngineOptions SamplingParams EngineStats ExpertStats EnginePlan RankPlan)
list(JOIN structs "|" any_struct)
foreach(header options.h request.h info.h)
  set(original "${PROJECT_SOURCE_DIR}/include/lockstep/${header}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${original}")
  file(READ "${original}" text)
  string(REGEX REPLACE "(struct [A-Z_ ]*(${any_struct}) {)" "\\1 int forgotten;" text "${text}")
  file(CONFIGURE OUTPUT "forgetful/lockstep/${header}" CONTENT "${text}" @ONLY)
endforeach()
add_test(NAME fields_need_a_row COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -Iforgetful
  "-I$<JOIN:$<TARGET_PROPERTY:lockstep_fields,INCLUDE_DIRECTORIES>,;-I>"
  "${PROJECT_SOURCE_DIR}/src/fields/completeness.cpp" COMMAND_EXPAND_LISTS)
list(TRANSFORM structs REPLACE "(.+)" "failed[^\n]*each member of \\1 needs one row")
list(JOIN structs ".*" all_complaints)
set_tests_properties(fields_need_a_row PROPERTIES PASS_REGULAR_EXPRESSION "${all_complaints}")

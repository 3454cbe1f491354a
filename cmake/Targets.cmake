# lockstep_add_subdirectories(<folder>): each of its folders that has a CMakeLists.txt.
function(lockstep_add_subdirectories parent)
  file(GLOB lists CONFIGURE_DEPENDS "${parent}/*/CMakeLists.txt")
  foreach(list ${lists})
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory("${folder}")
  endforeach()
endfunction()

# lockstep_module(<name> [EXCLUDE <file>...] DEPENDS ...): every source file in a folder of src/, as
# the static library lockstep_<name>. Tests link these; users link the shared libraries.
function(lockstep_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "EXCLUDE;DEPENDS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp)
  list(REMOVE_ITEM sources ${arg_EXCLUDE})
  add_library(lockstep_${name} STATIC ${sources})
  target_include_directories(lockstep_${name} PUBLIC "${PROJECT_SOURCE_DIR}/include"
                                                     "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(lockstep_${name} PUBLIC ${arg_DEPENDS})

  # A unity build compiles each folder as one file, so a change to one leaves the others cached.
  set_target_properties(lockstep_${name} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${name}/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# lockstep_export_only(<target> <pattern>...): hides all other symbols. Hidden visibility leaves the
# standard library's templates exported, where they could stand in for another library's.
function(lockstep_export_only target)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}.map")
  file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: ${ARGN}; local: *; };\n")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script}")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${script}")
endfunction()

# lockstep_shared_library(<name> FILE <file> MODULES ...): exports the public API of some modules
# as lockstep::<name>.
function(lockstep_shared_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FILE" "MODULES")
  set(target lockstep_${name}_shared)
  add_library(${target} SHARED)
  add_library(lockstep::${name} ALIAS ${target})
  foreach(module ${arg_MODULES})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:lockstep_${module}>)
    target_link_libraries(${target} PRIVATE lockstep_${module})
  endforeach()
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${arg_FILE} EXPORT_NAME ${name}
                        SOVERSION ${PROJECT_VERSION_MAJOR})
  lockstep_export_only(${target} "_ZN8lockstep*" "_ZNK8lockstep*" "_ZT?N8lockstep*")
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:include>)
  if(SKBUILD)
    set(links NAMELINK_SKIP)  # A wheel cannot hold a symbolic link.
  endif()
  install(TARGETS ${target} EXPORT lockstep LIBRARY DESTINATION lib ${links})
endfunction()

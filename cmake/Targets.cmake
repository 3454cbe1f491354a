# lockstep_module(<name> SOURCES ... DEPENDS ...): one folder of src/, as the static library
# lockstep_<name>. Tests link these; users link the shared libraries.
function(lockstep_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_library(lockstep_${name} STATIC ${arg_SOURCES})
  target_include_directories(lockstep_${name} PUBLIC "${PROJECT_SOURCE_DIR}/include"
                                                     "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(lockstep_${name} PUBLIC ${arg_DEPENDS})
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
                        VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:include>)
  install(TARGETS ${target} EXPORT lockstep LIBRARY DESTINATION lib)
endfunction()

lockstep_module(image DEPENDS lockstep_text lockstep_weights)
target_link_libraries(lockstep_image PRIVATE PkgConfig::jpeg PkgConfig::png PkgConfig::webp)
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

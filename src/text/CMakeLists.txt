lockstep_module(text DEPENDS lockstep_base)
target_link_libraries(lockstep_text PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)

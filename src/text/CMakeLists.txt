lockstep_module(text
  SOURCES
    added_tokens.cpp
    bpe.cpp
    byte_level.cpp
    decoder.cpp
    detokenizer.cpp
    normalizer.cpp
    output_text.cpp
    post_processor.cpp
    pre_tokenizer.cpp
    regex.cpp
    tokenizer.cpp
    unicode_versions.cpp
    utf8.cpp
    vocabulary.cpp
  DEPENDS lockstep_base)
target_link_libraries(lockstep_text PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)

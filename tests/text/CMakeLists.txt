lockstep_test(text SOURCES chat_template_test.cpp reply_parser_test.cpp tokenizer_test.cpp
              DEPENDS lockstep_text)

# The Python tests compare its answers with those of tokenizers and transformers.
add_executable(text_driver driver.cpp)
target_link_libraries(text_driver PRIVATE lockstep_text)

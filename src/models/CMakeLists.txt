lockstep_module(models
  SOURCES config.cpp decoder.cpp deepseek.cpp granite.cpp idefics3.cpp llama.cpp model.cpp qwen.cpp
          rope.cpp unread_keys.cpp
  DEPENDS lockstep_layers)

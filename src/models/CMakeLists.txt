lockstep_module(models SOURCES config.cpp llama.cpp model.cpp qwen.cpp rope.cpp
                DEPENDS lockstep_layers)

lockstep_module(layers SOURCES attention.cpp context.cpp dense.cpp experts.cpp latent_attention.cpp
                DEPENDS lockstep_platform lockstep_weights)

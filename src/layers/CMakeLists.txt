lockstep_module(layers
  SOURCES attention.cpp context.cpp dense.cpp experts.cpp latent_attention.cpp lora.cpp vision.cpp
  DEPENDS lockstep_platform lockstep_weights)

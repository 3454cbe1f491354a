lockstep_module(layers SOURCES attention.cpp context.cpp dense.cpp
                DEPENDS lockstep_platform lockstep_weights)

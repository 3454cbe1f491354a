lockstep_module(tensor SOURCES box.cpp tensor.cpp DEPENDS lockstep_base)

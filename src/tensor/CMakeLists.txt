lockstep_module(tensor DEPENDS lockstep_base)
set_source_files_properties(quantizer.cpp reduce.cpp PROPERTIES COMPILE_OPTIONS -O3)

lockstep_module(tensor SOURCES box.cpp copy.cpp host_ops.cpp reduce.cpp tensor.cpp DEPENDS lockstep_base)
set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3)

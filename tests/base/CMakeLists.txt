lockstep_test(base SOURCES encoding_test.cpp file_stamp_test.cpp host_test.cpp DEPENDS lockstep_base)

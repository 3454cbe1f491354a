lockstep_test(tensor SOURCES tensor_test.cpp DEPENDS lockstep_tensor)

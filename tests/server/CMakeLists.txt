lockstep_test(server SOURCES memory_budget_test.cpp DEPENDS lockstep_server)

#pragma once

// Everything else in the libraries is hidden.
#define LOCKSTEP_API __attribute__((visibility("default")))
// For a class that would otherwise be exported with the one that it is nested in.
#define LOCKSTEP_HIDDEN __attribute__((visibility("hidden")))

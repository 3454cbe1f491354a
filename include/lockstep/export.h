#pragma once

// Everything else in the libraries is hidden.
#define LOCKSTEP_API __attribute__((visibility("default")))

# lockstep_require(<variable> <package>): notes Debian's package unless the variable is true.
macro(lockstep_require found package)
  if(NOT ${found})
    list(APPEND LOCKSTEP_MISSING ${package})
  endif()
endmacro()

# Under pip, this line is all that a user has to go on. The indent keeps CMake from wrapping it.
function(lockstep_check_requirements)
  if(LOCKSTEP_MISSING)
    list(JOIN LOCKSTEP_MISSING " " packages)
    message(FATAL_ERROR "Lockstep needs more system packages. On Debian or Ubuntu, run:\n"
                        "  sudo apt-get install ${packages}")
  endif()
endfunction()

lockstep_module(image
  SOURCES
    access.cpp
    base64.cpp
    decode.cpp
    jpeg.cpp
    orientation.cpp
    pixels.cpp
    png.cpp
    processor.cpp
    prompt.cpp
    public_address.cpp
    resize.cpp
    source.cpp
    webp.cpp
  DEPENDS lockstep_text lockstep_weights)
target_link_libraries(lockstep_image PRIVATE PkgConfig::jpeg PkgConfig::png PkgConfig::webp)
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

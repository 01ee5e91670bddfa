# Included into llama.cpp's project: its "common" library is two thirds of the build, and unused here.
set(LLAMA_BUILD_COMMON OFF)

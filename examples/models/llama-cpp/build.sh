#!/bin/sh
# LLAMA_PREFIX is the folder that holds llama.cpp's include/ and lib/.
set -eu
mkdir -p build
cc -O2 -o build/adapter adapter.c ../../c/protocol.c -I../../c -I"$LLAMA_PREFIX/include" \
  -L"$LLAMA_PREFIX/lib" -Wl,-rpath,"$LLAMA_PREFIX/lib" -lllama

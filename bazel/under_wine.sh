#!/bin/sh
# Runs a test's Windows program, in a prefix of its own.
export WINEPREFIX="$TEST_TMPDIR/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
exec wine "$@"

#!/usr/bin/env bash
# Runs the Windows build of Python under Wine, with this script's arguments, from the repository's root.
# The first call sets everything up in .venv/windows. It needs Linux on x86-64, micromamba, and these Debian packages:
#     apt-get install --no-install-recommends wine wine64 binutils-mingw-w64-x86-64
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD/.venv/windows

for program in wine micromamba x86_64-w64-mingw32-ld; do
    command -v $program >/dev/null || { echo "$program is missing: see the top of $0." >&2; exit 1; }
done

export WINEPREFIX=$home/prefix WINEDEBUG=${WINEDEBUG:--all}
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe="  # No dialogs, and no menu entries.
# Microsoft's C++ runtime, which comes with this Python. Wine 8's own corrupts the heap on some of torch's exceptions.
WINEDLLOVERRIDES+=";vcruntime140,vcruntime140_1,msvcp140=n,b"
export WINEPATH="Z:$home/python/Library/bin"
export KMP_AFFINITY=disabled  # Otherwise torch's OpenMP stops at a call that Wine lacks.

set_up() {
    [ -e "$home/python/python.exe" ] ||
        micromamba create --quiet --yes --prefix "$home/python" --platform win-64 --channel conda-forge python=3.11

    # pip would choose dependencies by the markers of Linux. numpy 2 calls C functions that Wine 8 lacks.
    "${PYTHON:-python3}" -m venv "$home/tools"
    "$home/tools/bin/pip" install --quiet uv
    "$home/tools/bin/uv" pip install --quiet --python "$home/tools/bin/python" --python-platform windows \
        --python-version 3.11 --only-binary :all: --target "$home/python/Lib/site-packages" \
        --requirements pyproject.toml --extra all torch==2.13.0 numpy==1.26.4 hypothesis openai pytest pytest-timeout

    # Rust extensions take random numbers from a library that Wine 8 lacks. This one forwards to the older function.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 -o "$home/python/bcryptprimitives.dll" "$home/random.def"

    wine winecfg -v win10
    # Windows' default, which Wine does not have: a paging file of a size that the system chooses.
    wine reg add 'HKLM\SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management' /f \
        /v PagingFiles /t REG_MULTI_SZ /d '?:\pagefile.sys'
}

wanted=$(cat pyproject.toml tests/windows/wine.sh | cksum)
if [ "$(cat "$home/ready" 2>/dev/null)" != "$wanted" ]; then
    set_up >&2
    echo "$wanted" >"$home/ready"
fi

# Only now, since the Python of Linux would load Wine's sitecustomize.py too.
export PYTHONPATH="Z:$PWD/src;Z:$PWD/tests/windows"
export PYTHONPYCACHEPREFIX="Z:$home/bytecode" PYTHONDONTWRITEBYTECODE=  # Or each process would compile torch anew.
# Under Wine, Python starts only if its standard streams are pipes or a terminal.
: | wine "$home/python/python.exe" "$@" 2>&1 | cat

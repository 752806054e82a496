"""What every part uses: the console, files, threads, the hardware, pickles and charts."""

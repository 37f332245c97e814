from temporal_once.cli import main

main()

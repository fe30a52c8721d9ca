from audiotok.cli import main

main()

from kvbus.cli import main

main()

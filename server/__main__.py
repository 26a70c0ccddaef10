from ferrule.server.cli import main

main()

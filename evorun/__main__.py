from evorun.cli.main import main

main()

from octomoe.cli import main

main()

from fastkge.cli import main

main()

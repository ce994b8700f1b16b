from mqrl.cli import main

main()

from tensorpier_server.cli import main

main()

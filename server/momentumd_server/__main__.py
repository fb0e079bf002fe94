from momentumd_server.cli.main import main

main()

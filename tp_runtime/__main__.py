from tp_runtime.cli import main

main()

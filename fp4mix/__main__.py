from fp4mix.cli import main

main()

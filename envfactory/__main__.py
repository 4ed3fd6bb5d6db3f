from envfactory.cli import main

raise SystemExit(main())

from opgraph.cli import main

raise SystemExit(main())
